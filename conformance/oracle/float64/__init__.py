"""The oracle for cases too large or too long for mpmath, against which the tests prove it."""
