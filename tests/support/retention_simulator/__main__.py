"""With one number, replays that seed. With two, runs that range of seeds."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from . import simulate

if __name__ == "__main__":
    first, *last = map(int, sys.argv[1:])
    if last:
        with ProcessPoolExecutor() as pool:
            print(dict(sum(pool.map(simulate, range(first, *last), chunksize=50), Counter())))
    else:
        print(dict(simulate(first, verbose=True)))
