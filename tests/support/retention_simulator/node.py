"""A node's buffers, which hold what the rules' actions have put there."""

from collections import Counter

from flytekitplugins_elastic.checkpoint.server.memory import retention
from flytekitplugins_elastic.checkpoint.server.memory import retention_io as io


class Node:
    def __init__(self, job, name):
        self._job, self.name, self.state = job, name, io.Retention(job.extra_buffers)
        self.labels, self.kinds = {}, {}
        self._users = Counter()

    @property
    def parts(self):
        return {key for key in self.labels.values() if key}

    def tell(self, event):
        self.state, actions = retention.step(self.state, event)
        self._job.trace(self.name, event, actions)
        used, has_lost_a_part = None, False
        for action in actions:
            key = getattr(action, "key", None)
            assert key or not self._users[action.slot], "a buffer is taken from its reader or writer"
            has_lost_a_part |= self.labels.get(action.slot) not in (None, key)
            self.labels[action.slot] = key
            if isinstance(action, io.Use):
                used = action.slot
                self.kinds[used] = event.key.kind
            elif isinstance(action, io.Free):
                del self.labels[action.slot], self.kinds[action.slot]
        if has_lost_a_part:
            self._job.check_steps()
        return used

    def begin_write(self, key):
        slot = self.tell(io.Write(key, self._job.sizes[key.kind]))
        self._users[slot] += 1
        self._job.check_memory(self)
        return slot

    def end_write(self, slot, is_whole=True):
        self._users[slot] -= 1
        self.tell(io.WriteEnded(slot, is_whole))

    def hold(self, keys):
        slots = [slot for slot, key in self.labels.items() if key in keys]
        for slot in slots:
            self._users[slot] += 1
            self.tell(io.ReadBegan(slot))
        return slots

    def release(self, slots):
        for slot in slots:
            self._users[slot] -= 1
            self.tell(io.ReadEnded(slot))
