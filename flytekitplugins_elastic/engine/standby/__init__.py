"""Standby workers, which run the next round's set-up while this round trains."""
