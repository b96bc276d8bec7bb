"""The processes that a learner starts and watches on its own machine."""
