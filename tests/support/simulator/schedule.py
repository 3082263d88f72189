"""What happens to a job, and when."""

import random

from flytekitplugins_elastic.checkpoint.server.memory import placement
from flytekitplugins_elastic.engine.protocol import election, leader, node
from flytekitplugins_elastic.engine.protocol import node_io as io

from .job import Job
from .standbys import GPU_ERROR

HORIZON = 8000


def simulate(seed, verbose=False, node=node, leader=leader, election=election, placement=placement):
    """Raises an `AssertionError` if a promise is broken."""
    try:
        job = Job(chance := random.Random(seed), node, leader, election, placement, verbose, standby=seed % 3 == 0)
        for number in range(job.replicas):
            job.schedule_pod(number, chance.choice((0, 0, 1, 40)) * chance.random())
        faults = FAULTS + FOR_STANDBYS * job.leader_rules.standby
        kinds = chance.sample(faults, chance.choice((1, 2, 3, len(faults))))
        for _ in range(chance.choice((0, 1, 2, 3, 5))):
            _plan(job, [chance.choice(kinds) for _ in range(chance.choice((1, 1, 2)))])
        job.clock.run(until=lambda: job.is_over or job.clock.now > HORIZON)
        job.checks.finished()
    except Exception as error:
        raise AssertionError(f"{error!r}\nTo replay it: make simulate SEED={seed}") from error
    return job


def _plan(job, faults):
    """Some strike at any time, and some just as a node acts, where races are."""
    chance = job.chance

    def strike(pod=None):
        for fault in faults:
            target = pod if pod and chance.random() < 0.5 else None
            job.clock.after(chance.choice((0, 0.01, 0.3, 3)) * chance.random(), _strike, job, fault, target)

    if chance.random() < 0.5:
        job.clock.after(chance.uniform(0, 20 + 4 * job.steps), strike)
    else:
        moments = io.Prepare, io.StartWorkers, io.StopWorkers, io.MakeOffer, io.Convert, io.Store, io.Flush, io.Leave
        moments += (io.StartStandbys, io.StopWorkers) * job.leader_rules.standby
        job.checks.ambushes.append([chance.choice(moments), chance.randint(1, 3), strike])


def _strike(job, fault, pod):
    if living := [each for each in job.pods.values() if each.is_alive]:
        pod = pod if pod and pod.is_alive else job.chance.choice(living)
        job.trace(pod, "meets the fault", fault.__name__)
        job.checks.faults.append(fault.__name__)
        fault(job, pod)


def _for_a_while(job, change):
    seconds = job.chance.choice((0.5, 3, 9, 12, 12, 45, 45, 250))
    job.checks.trouble += seconds
    job.trace("it lasts", seconds)
    change(1)
    job.clock.after(seconds, change, -1)


def _maybe_for_good(job, pod):
    if job.chance.random() < 0.4:
        job.gone_for_good.add(pod.number)


def worker_raises(job, pod, message=None):
    if pod.workers and pod.workers.fail(message or f"the real cause on {pod.node.id}"):
        job.checks.failed_rounds.add(pod.workers.round.view.round_id)


def worker_hangs(job, pod):
    if pod.workers and pod.workers.hang():
        job.checks.failed_rounds.add(pod.workers.round.view.round_id)


def kill(job, pod):
    _maybe_for_good(job, pod)
    pod.end(137)


def power_off(job, pod):
    _maybe_for_good(job, pod)
    pod.end(137, vanishes=True)


def evict(job, pod):
    _maybe_for_good(job, pod)
    pod.tell(io.Evicted())
    job.clock.after(30, pod.end, 137)


def crash_a_thread(job, pod):
    pod.tell(io.Crashed())


def stall(job, pod):
    _for_a_while(job, pod.freeze)


def silence(job, pod):
    _for_a_while(job, lambda by: job.network.cut([(pod.number, None), (None, pod.number)], by))


def cut_one_way(job, pod):
    other = job.chance.choice([None, "etcd", *range(job.replicas)])
    link = job.chance.choice([(pod.number, other), (other, pod.number)])
    job.trace("the link", link)
    _for_a_while(job, lambda by: job.network.cut([link], by))


def split(job, pod):
    """Both sides still reach the stores, or one of them does."""
    side = {pod.number, *job.chance.sample(range(job.replicas), job.replicas // 2)}
    others = [*(set(range(job.replicas)) - side), *job.chance.choice(([], [], ["etcd", "sink"]))]
    job.trace("the sides", side, others)
    _for_a_while(job, lambda by: job.network.cut(_between(side, others), by))


def cut_off_for_good(job, pod):
    """From every other pod, and from no store."""
    job.cut_off_for_good.add(pod.number)
    job.network.cut(_between([pod.number], range(job.replicas)), 1)


def _between(side, others):
    return [link for a in side for b in others for link in ((a, b), (b, a))]


def break_a_node(job, pod):
    job.lasting_trouble[pod.number] = worker_raises
    worker_raises(job, pod)


def run_out_of_memory(job, pod):
    job.lasting_trouble[pod.number] = run_out_of_memory
    job.deaths[pod.number] += 1
    pod.end(137)


def stick(job, pod):
    pod.sticks_for = job.chance.choice((3, 20, 5000))
    job.checks.stuck_for_good |= {pod.number} if pod.sticks_for > 20 else set()
    worker_raises(job, pod)


def free_memory_slowly(job, pod):
    """From now on, at every stop."""
    pod.releases_for = job.chance.choice((0.2, 30, leader.GPU_RELEASE_TIMEOUT))
    job.checks.trouble += pod.releases_for
    job.chance.choice((worker_raises, worker_hangs))(job, pod)


def lose_the_gpus(job, pod):
    job.without_gpus.add(pod.number)
    pod.end(137)


def take_a_store_away(job, _):
    place = job.chance.choice(("etcd", "sink"))
    job.trace("the store", place)
    _for_a_while(job, lambda by: job.network.cut([(place, None), (None, place)], by))


def fill_the_sink(job, _):
    _for_a_while(job, lambda by: setattr(job, "is_sink_full", job.is_sink_full + by))


def spoil_the_inputs(job, pod):
    _for_a_while(job, lambda by: job.unfit.update({pod.number: by}))
    pod.end(137)


def gpu_fails(job, pod):
    worker_raises(job, pod, GPU_ERROR)


def standby_dies(job, pod):
    if pod.standbys:
        pod.standbys.die()


def standby_goes_stale(job, pod):
    if pod.standbys:
        pod.standbys.is_stale = True


def standby_spoils_late(job, pod):
    if pod.standbys:
        pod.standbys.spoils_late = True
    worker_raises(job, pod)


def break_the_standbys(job, pod):
    job.broken_standbys.add(pod.number)
    standby_dies(job, pod)


FOR_STANDBYS = [gpu_fails, standby_dies, standby_goes_stale, break_the_standbys]
FOR_STANDBYS += [worker_raises, evict, standby_spoils_late] * 3
FAULTS = [
    *(worker_raises, worker_hangs, kill, power_off, evict, crash_a_thread, stall, silence, cut_one_way),
    *(take_a_store_away, fill_the_sink, spoil_the_inputs),
    *(split, cut_off_for_good, break_a_node, run_out_of_memory, stick, free_memory_slowly, lose_the_gpus),
]
