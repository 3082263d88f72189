"""A private network for pods. Its bridge is in a namespace of its own, so no packet can leave it."""

import contextlib
import itertools
import os
import shutil
import subprocess
import uuid

import container
import pytest
from servers import unused_port

_serial = itertools.count(2)


def open_network(folder):
    if os.geteuid() == 0 and shutil.which("ip") and not os.environ.get("TEST_ON_LOOPBACK"):
        return Bridge(folder)
    return Loopback()


class Loopback:
    """For those who are not root: pods share this machine's address and name."""

    address = "127.0.0.1"

    def __init__(self):
        self._port = unused_port()

    def endpoint(self, _):
        return f"127.0.0.1:{self._port}"

    def attach(self, name, resolvable, shared_memory):
        return []

    def detach(self, name):
        pass

    def publish(self, name):
        pass

    def set_link(self, name, up):
        pytest.skip("cutting a link needs root and iproute2")

    def set_path(self, name, others, up):
        self.set_link(name, up)

    def close(self):
        pass


class Bridge:
    """The calling thread moves to the bridge's namespace, and with it the servers that it starts."""

    address = "10.77.0.1"

    def __init__(self, folder):
        self._folder, self._hub = folder, f"elastic-{uuid.uuid4().hex[:8]}"
        self._pods, self._published, self._namespaces = {}, set(), [self._hub]
        self._home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        (folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")
        _ip("netns", "add", self._hub)
        self._in_hub(
            "link add br0 type bridge", f"addr add {self.address}/16 dev br0", "link set br0 up", "link set lo up"
        )
        with open(f"/run/netns/{self._hub}") as hub:
            container.join_network(hub.fileno())

    def endpoint(self, name):
        return f"{name}:23456"

    def attach(self, name, resolvable, shared_memory):
        """Gives the pod a new address, and returns the words that start a command inside it."""
        number = next(_serial)
        namespace, link, address = f"{self._hub}-{number}", f"v{number}", f"10.77.{number // 250}.{number % 250 + 2}"
        _ip("netns", "add", namespace)
        self._namespaces.append(namespace)
        self._in_hub(f"link add {link} type veth peer name eth0 netns {namespace}", f"link set {link} master br0 up")
        _batch(namespace, f"addr add {address}/16 dev eth0", "link set eth0 up", "link set lo up")
        self._pods[name] = (link, address, namespace)
        (self._published.add if resolvable else self._published.discard)(name)
        self._write_hosts()
        mounts = {"/etc/hosts": self._folder / f"{name}.hosts", "/etc/nsswitch.conf": self._folder / "nsswitch.conf"}
        return container.words(namespace, name, mounts | {"/dev/shm": shared_memory})

    def detach(self, name):
        self._published.discard(name)
        self._write_hosts()

    def publish(self, name):
        self._published.add(name)
        self._write_hosts()

    def set_link(self, name, up):
        # Leaving the bridge drops packets in silence. A link that is down would tell the pod.
        self._in_hub(f"link set {self._pods[name][0]} {'master br0' if up else 'nomaster'}")

    def limit_speed(self, name, megabits):
        """Each way."""
        link, _, namespace = self._pods[name]
        for place, device in ((self._hub, link), (namespace, "eth0")):
            shaper = f"qdisc replace dev {device} root tbf rate {megabits}mbit burst 512kb latency 20ms"
            subprocess.run(["tc", "-n", place, *shaper.split()], check=True)

    def set_path(self, name, others, up):
        """Between one pod and some others, in silence. "servers" stands for those that the test has started."""
        places = self._pods | {"servers": (None, self.address, None)}
        for a, b in (pair for other in others for pair in ((name, other), (other, name))):
            if namespace := places[a][2]:
                nowhere = f"neigh replace {places[b][1]} lladdr 02:00:00:00:00:01 dev eth0 nud permanent"
                _batch(namespace, f"neigh del {places[b][1]} dev eth0" if up else nowhere)

    def close(self):
        container.join_network(self._home)
        os.close(self._home)
        for namespace in self._namespaces:
            with contextlib.suppress(subprocess.CalledProcessError):
                _ip("netns", "delete", namespace)

    def _write_hosts(self):
        """As in Kubernetes, a pod always knows its own name, and others' once they are ready."""
        for reader in list(self._pods):
            known = [f"{pod[1]} {name}" for name, pod in list(self._pods.items()) if name in self._published | {reader}]
            path = self._folder / f"{reader}.hosts"
            path.touch()
            with path.open("r+") as hosts:  # In place and at one length, so that it is never seen empty.
                hosts.write("\n".join(["127.0.0.1 localhost", *known, ""]).ljust(2000, "#"))

    def _in_hub(self, *commands):
        _batch(self._hub, *commands)


def _ip(*arguments, **options):
    subprocess.run(["ip", *arguments], check=True, text=True, **options)


def _batch(namespace, *commands):
    _ip("-n", namespace, "-batch", "-", input="\n".join(commands))
