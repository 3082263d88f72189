"""A node's place in the job, and what each view means for it."""

from __future__ import annotations

from .messages import Message, Offer, Phase, View


class Seat(Message, frozen=True):
    offer: Offer
    round_id: str | None = None
    """Set once the node has entered a round with its offer."""

    def is_invited(self, view: View) -> bool:
        return view.phase is Phase.RUNNING and self.round_id is None and view.rank_of(self.offer) is not None

    def is_spent(self, view: View) -> bool:
        """Whether the round of this offer is over, with more to come."""
        if view.phase.is_ending:
            return False
        if self.round_id is not None:
            return view.phase is not Phase.RUNNING or view.round_id != self.round_id
        return view.phase is not Phase.RUNNING and view.rank_of(self.offer) is not None
