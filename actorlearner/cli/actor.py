"""Run one actor. It learns the env and the policy from its learner."""

import logging
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from actorlearner.cli.flags import seconds

log = logging.getLogger(__name__)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--connect", required=True, metavar="ADDR", help="The learner's tcp://HOST:PORT or ipc://PATH.")
    add("--key", metavar="FILE", help="The actor.key file from `keygen`.")
    add("--device", metavar="D", help="Where to run the policy. Default: the learner's --actor-device.")
    add("--env", help="Step this env, whatever the learner names, and import nothing else that it names.")
    add("--allow", nargs="+", default=[], metavar="NAME", help="With --env: modules, files or variables to allow too.")
    add("--profile", metavar="DIR", type=Path, help="Write a profile there.")
    add("--give-up", metavar="TIME", type=seconds, default=300, help="How long to wait for a learner. [300]")


def run(arguments: Namespace) -> int:
    from actorlearner.actor import profiles
    from actorlearner.actor.loop import Actor
    from actorlearner.transport import keys

    own = {"env": arguments.env} if arguments.env else {}
    if arguments.device:
        from actorlearner.processes import hardware

        hardware.device(arguments.device)  # refuses a wrong one now; the card is chosen once the actor has its id
        own["actor_device"] = arguments.device
    key = keys.read(arguments.key, "actor") if arguments.key else None
    if arguments.allow and not arguments.env:
        log.warning("--allow will have no effect without --env: this actor imports whatever its learner names")
    allowed = tuple(arguments.allow) if arguments.env else None
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    Actor(arguments.connect, key, arguments.give_up, arguments.profile, own=own, allowed=allowed).run()
    print("the learner has finished")
    if arguments.profile:
        print(profiles.summary(arguments.profile))
    return 0
