"""The interfaces that users call, their input checks, and what they return."""
