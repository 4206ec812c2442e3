"""`ProxyPool`: several replicas of one object, and the choice of a replica for each call."""
