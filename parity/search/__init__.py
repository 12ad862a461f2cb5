"""One test item or one call of `check`: draw examples, shrink a failure, diagnose it, and give the result."""
