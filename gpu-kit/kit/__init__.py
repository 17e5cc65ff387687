"""Starts servers and agents, loads them, and judges what they did. It needs only the standard library."""
