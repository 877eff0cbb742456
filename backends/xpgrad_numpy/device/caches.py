"""What is assumed about any processor's caches."""

CACHE_LINE = 64
#: How many of attention's scores compiled code holds at a time. The cache has room for these.
MOST_SCORES = 2**21
