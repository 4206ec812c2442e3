"""`ProxyPool`: several replicas of one object, and the choice of a replica for each call.

A pool is a `WorkerGroup` whose workers all have the same factory. It has no thread, so calls move
between its workers only while somebody sends or waits.

    pool.py        the public class
    balancer.py    which worker gets which call or lease, and when a replica is recycled
    leases.py      who holds a lease, and whether waiting for that lease would deadlock
    broadcasts.py  giving a new replica each broadcast exactly once
    mapping.py     the bounded window of `map` and `amap`
"""
