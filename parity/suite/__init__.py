"""What users declare: suites, cases, dims, inputs, layouts and budgets."""
