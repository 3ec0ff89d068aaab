"""`export`, and the files that go beside a target's own."""
