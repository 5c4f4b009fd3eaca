"""The watchdog on real ranks and on simulated ones, and the rigs that its other tests share."""
