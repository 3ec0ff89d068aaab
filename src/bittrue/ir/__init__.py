"""The integer program: what a device computes, as plain data that belongs to no file format."""
