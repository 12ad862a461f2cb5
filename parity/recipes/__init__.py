"""Suites with no code. The options of `parity check`, or a case in a TOML file, are a recipe for an ordinary suite."""
