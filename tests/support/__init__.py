"""Helpers and stored files that several tests share."""
