"""Records, the SQL store that keeps them, and the winners that follow from them."""
