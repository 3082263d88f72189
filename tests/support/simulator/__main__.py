"""With one number, replays that seed. With two, runs that range of seeds."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from . import simulate


def ending_of(seed):
    return simulate(seed).ending


if __name__ == "__main__":
    first, *last = map(int, sys.argv[1:])
    if last:
        with ProcessPoolExecutor() as pool:
            print(dict(Counter(pool.map(ending_of, range(first, *last), chunksize=250))))
    else:
        print(simulate(first, verbose=True).ending)
