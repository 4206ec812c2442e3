"""`Episodes`: a client of a batch, which plays a pool of games and can be saved and resumed."""
