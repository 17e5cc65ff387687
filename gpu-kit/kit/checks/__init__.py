"""The sections of the report. Each module's `section` gives its checks."""
