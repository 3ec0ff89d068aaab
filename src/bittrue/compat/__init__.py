"""Other tools' calls, as thin layers over bittrue's public API. See docs/migration.md."""
