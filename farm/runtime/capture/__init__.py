"""Records the Triton launches and the compiled graphs of an unchanged program, and writes them as a campaign."""
