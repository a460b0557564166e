"""The driver, devices, streams, staging and copies, and all that is particular to an OS."""
