"""Where an actor's policies run: in its own process, or in a server beside the learner."""
