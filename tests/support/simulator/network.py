"""The clock, and what lies between the pods. A place is a pod's number, "etcd" or "sink"."""

import heapq
import itertools
from collections import Counter, deque

from flytekitplugins_elastic.engine.protocol.election import QUIET

SILENCE, SUSPECT_PATIENCE = 10, 2


class Clock:
    def __init__(self):
        self.now, self._queue, self._order = 0.0, [], itertools.count()

    def after(self, seconds, function, *args):
        heapq.heappush(self._queue, (self.now + max(0, seconds), next(self._order), function, args))

    def run(self, until):
        while self._queue and not until():
            self.now, _, function, args = heapq.heappop(self._queue)
            function(*args)


class Network:
    def __init__(self, clock, chance):
        self.clock, self.chance = clock, chance
        self._cuts = Counter()
        self._observers = []
        self.changed_at = 0

    def carries(self, source, target):
        cuts = self._cuts
        return source == target or not (cuts[source, target] or cuts[source, None] or cuts[None, target])

    def connects(self, a, b):
        return self.carries(a, b) and self.carries(b, a)

    def cut(self, links, by):
        """None stands for every place. `by` is 1 to cut and -1 to mend, since faults overlap."""
        for link in links:
            self._cuts[link] += by
        self.changed_at = self.clock.now
        self.changed()

    def latency(self):
        return self.chance.choice((0.001, 0.001, 0.002, 0.01, 0.2)) * self.chance.random()

    def observe(self, observer):
        """It is reviewed whenever a link or a pod changes, for as long as it `is_open`."""
        self._observers.append(observer)
        observer.review()

    def changed(self):
        self._observers = [observer for observer in self._observers if observer.is_open]
        for observer in list(self._observers):
            if observer.is_open:
                observer.review()


class Pipe:
    """One direction of a TCP connection: in order, and held up while the link is cut."""

    def __init__(self, network, source, target):
        self._network, self._ends = network, (source, target)
        self._held, self._arrival, self.is_open = deque(), 0, True
        network.observe(self)

    def send(self, function, *args):
        self._held.append((function, args))
        self.review()

    def review(self):
        clock = self._network.clock
        while self._held and self._network.carries(*self._ends):
            self._arrival = max(self._arrival + 1e-6, clock.now + self._network.latency())
            clock.after(self._arrival - clock.now, self._deliver, *self._held.popleft())

    def _deliver(self, function, args):
        if self.is_open:
            function(*args)


class Watch:
    """A connection to a heartbeat server. `on_lost` is told whether the node died, rather than went silent."""

    def __init__(self, network, watcher, target, on_lost, on_alive=None, suspect=False, on_quiet=None):
        self._network, self._watcher, self._target = network, watcher, target
        self._on_lost, self._on_alive, self._on_quiet = on_lost, on_alive, on_quiet
        self._patience = SUSPECT_PATIENCE if suspect else SILENCE
        self._is_connected, self._silence, self.is_open = False, None, True
        network.observe(self)

    def review(self):
        network, watcher, target = self._network, self._watcher, self._target
        way = network.carries if self._is_connected else network.connects
        is_reachable = way(target.number, watcher.number) and not target.has_vanished
        if watcher.has_left:
            self.is_open = False
        elif watcher.is_frozen:
            self._silence = None
        elif is_reachable and target.has_left:
            network.clock.after(network.latency(), watcher.do, self._lose, True)
        elif is_reachable and not target.is_frozen:
            self._silence = None
            if not self._is_connected and self._on_alive:
                network.clock.after(network.latency(), watcher.do, lambda: self.is_open and self._on_alive())
            self._is_connected, self._patience = True, SILENCE
        elif self._silence is None:
            silence = self._silence = object()
            if self._on_quiet:
                network.clock.after(QUIET * SILENCE, lambda: self._silence is silence and self._go_quiet())
            network.clock.after(self._patience, lambda: self._silence is silence and self._lose(False))

    def _go_quiet(self):
        if self.is_open:
            self._is_connected = False
            self._on_quiet()

    def _lose(self, has_died):
        if self.is_open:
            self.is_open = False
            self._on_lost(has_died)
