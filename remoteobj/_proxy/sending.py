"""Gives a proxy's or a pool's call to its worker, with the user's arguments.

For a worker in another process, the arguments are pickled, and pickling turns each reference and
loan among them into its number. For an object in this process nothing is pickled, so they are
replaced beforehand: see `local_arguments.py`.
"""

import sys
from typing import Any

from remoteobj._errors import ClosedError
from remoteobj._host.live import Reply
from remoteobj._host.verbs import LIVE_VERBS, Args, Kwargs, Verb
from remoteobj._proxy.blocks import check_blocks, open_blocks
from remoteobj._proxy.holds import Hold, living_holds
from remoteobj._proxy.loans import Loan, pickle_now
from remoteobj._proxy.local_arguments import resolve_locally
from remoteobj._wire.serialize import are_atoms, dumps_atoms
from remoteobj._workers.call import NEW
from remoteobj._workers.options import USUAL, Options
from remoteobj._workers.worker import Call

_MOST_PARTS_IN_QUICK_SEARCH = 200


def send(call: Call, options: Options) -> Call:
    """Submit `call` with these limits, and return it. A bad argument fails the call."""
    # Hot path: every command of a proxy comes through here.
    worker = call.worker
    if options is not USUAL:
        call.use(options)

    if worker.is_remote:
        if type(call.arguments) is tuple and are_atoms(call.arguments):
            call.encode = dumps_atoms
        elif Loan.living:  # Only `pickle_now` grants the call the loans in its arguments.
            is_pickled = pickle_now(call)
            if not is_pickled:
                return call
    elif Loan.living or living_holds or call.verb == "set":  # A `set` may store `live` itself.
        # If this worker keeps nothing, then a `Ref` could only be another worker's, which is a
        # mistake. That is not worth a search of large arguments.
        most_parts = _MOST_PARTS_IN_QUICK_SEARCH
        if worker.referenced or Loan.living:
            most_parts = sys.maxsize
        try:
            call.arguments = resolve_locally(worker, call.arguments, most_parts)
        except (ClosedError, ReferenceError) as error:
            call.fail(error)
            return call

    # Without the lock, a recycling could queue the call again just before it loses its arguments.
    with worker.mutex.lock:
        # A pool's call, which has `return_to`, is for any replica. So it belongs to no block, and
        # needs its arguments in case it moves.
        if open_blocks.get() and call.return_to is None:
            check_blocks(worker)
        worker.submit(call)
        if call.state is not NEW and call.return_to is None:
            call.arguments = None  # Or a future would keep the user's arguments alive.
    return call


def send_to_kept(
    hold: Hold,
    verb: Verb,
    path: str,
    args: Args,
    kwargs: Kwargs,
    keep: int = 0,
    options: Options | None = None,
) -> Call:
    """Send a command to the object of `hold`. By default, the limits are the hold's."""
    hold.check()
    call = Call(hold.worker, verb, path, (args, kwargs))
    call.target = hold.number
    call.keep = keep
    if hold.worker.max_restarts and verb in LIVE_VERBS:
        call.on_reply = record_success
    return send(call, options or hold.options)


def record_success(call: Call, value: Any) -> Any:
    """An `on_reply` that clears the worker's count of restarts in a row.

    A command that only looks up what a later command will use does not count. Otherwise
    `live.function()` could crash for ever, with a successful look-up before each call.
    """
    is_look_up = call.verb == "read" or (call.verb == "operate" and type(value) is Reply)
    if not is_look_up:
        call.worker.restarts_in_a_row = 0
    return value
