"""Decides which waiter answers a worker's question, and makes sure that it gets one answer.

A running command can ask the caller a *question*, such as to call a function that was lent to it.
The answer runs the user's code, which must not happen under a lock or in an unrelated thread. So
whoever reads the question only records it, as an `OpenQuestion`. It is answered later, outside
every lock, by whoever waits for the command that has asked. If nobody does, somebody who waits
behind that command must answer, or both would wait for ever.

What a question means is not known here: see `Hooks.answer_question`.
"""

import threading
from collections.abc import Sequence
from time import monotonic

from remoteobj._errors import CallCancelled
from remoteobj._host.borrowed import INTERRUPT
from remoteobj._wire.serialize import dumps, seal
from remoteobj._workers.call import CANCELLED, BaseCall, quiet
from remoteobj._workers.connection import OpenQuestion, answering
from remoteobj._workers.worker import Call, Worker

_PATIENCE_SECONDS = 1.0  # For so long, a question is left to the thread that sent its command.


def should_answer(question: OpenQuestion, calls: Sequence[Call], is_blocking: bool) -> bool:
    """Return whether the question is up to the current thread or task, which waits for `calls`."""
    call = question.call()
    if question.is_running or call is None:
        return False
    loans = call.loans
    if call in calls or loans is None:  # With no loans, none of the user's code will run.
        return True
    has_own_waiter = bool(call.wakers)
    if loans.thread == threading.get_ident():
        # That waiter is then a task of this thread, which cannot run while the thread blocks.
        return is_blocking or not has_own_waiter
    return not has_own_waiter and monotonic() > question.asked_at + _PATIENCE_SECONDS


async def answer(
    question: OpenQuestion, worker: Worker, calls: Sequence[Call], is_blocking: bool
) -> None:
    """Answer the question, if it is still up to this waiter. This suspends only if not blocking."""
    connection = question.connection
    call = None  # Set once this waiter has claimed the question.
    outer_questions = answering.get()
    try:
        with worker.mutex.lock:
            if connection.question is not question:
                return
            if not should_answer(question, calls, is_blocking):
                return
            # Ctrl-C: no call may come between these lines, or the claim would never be given up.
            call = connection.pending[0]
            question.is_running = True
        if not question.has_run:  # Otherwise Ctrl-C has kept the answer from being sent.
            question.has_run = True
            answering.set((*outer_questions, question))
            run = worker.hooks.answer_question
            question.answer = await run(question.message, call, is_blocking)
    finally:
        if call:
            question.is_running = False
            answering.set(outer_questions)
            _send_answer(question, worker, call)


def _send_answer(question: OpenQuestion, worker: Worker, call: BaseCall) -> None:
    """Send the answer. If the callback was interrupted and gave none, cancel the command."""
    content = question.answer
    if content is None:
        if not call.done:
            error = CallCancelled(f"{call} was interrupted in the middle of a callback")
            worker.exclusively(quiet(call).fail, error, CANCELLED)
        content = seal(dumps((INTERRUPT, None, [])))
    worker.exclusively(question.connection.send_answer, question, content)


def answer_blocking(worker: Worker, calls: Sequence[Call]) -> bool:
    """Answer the worker's question, if it has one that is up to this thread. Return whether so."""
    question = worker.connection.question
    if question is None or not should_answer(question, calls, is_blocking=True):
        return False
    # The coroutine never suspends, so this runs it to its end without an event loop.
    for _ in answer(question, worker, calls, is_blocking=True).__await__():
        pass
    return True
