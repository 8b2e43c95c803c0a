"""What users do with results: merge, pull, explain, compare and revoke them."""
