"""Servers, databases and faults for the tests."""
