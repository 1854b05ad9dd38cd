"""Run cases through an implementation, judge the answers, and explain the failures."""
