"""Records the Triton launches of an unchanged program, and writes them as a campaign."""
