"""`flyte-elastic run`: the engine under torchrun's command line. It knows no Flyte."""
