"""Proxies: how the caller uses an object that lives in a worker.

There are two ways to use the object. *Commands*, such as `proxy.call("step", 1)`, copy their
arguments and results, and can return a `Future`. `proxy.live` gives ordinary Python syntax, and
leaves a result in the worker unless a copy would be just as good. Both make a `Call`, and leave
sending and waiting to `_workers/`. All code in this folder runs in the caller.

Terms
-----

- A *kept* object stays in the worker under a number, because a `Ref`, a `Stream` or a live value
  refers to it.
- A *hold* is the caller's claim on one kept object. When the hold ends, the worker drops it.
- A *stand-in* is a local object that forwards each use of itself to an object in another process.
  Users know the caller's stand-ins as *live values*. A worker has stand-ins for lent values.
- A *block* is a user's `with` or `for` statement over a live value, while it runs. (The verb, as in
  `wait.block`, has its usual meaning.)
- To *collect* a reply is to hand its value or its error to the user.

How a call through `live` travels
---------------------------------

Take `sheet = proxy.live.create_sheet(names)`, where `names` is a list.

1. `Proxy.live` gives the object's stand-in. The first time, it asks the worker to describe the
   object's class, and `live_classes.make_class` makes a class that has the same methods.
2. The stand-in's `create_sheet` calls `live_commands.run`. The list can change, so `LiveArguments`
   enters it in an inventory, which travels with the arguments.
3. `run` sends an "invoke" command through the proxy's `_submit` and `sending.send`, and waits.
4. In the worker, `_host/live.py` runs the method. The workbook still refers to the new sheet, so
   the sheet is kept. The `Reply` has a placeholder for it, and the changes to the copy of `names`.
5. `live_commands.opening_reply` makes a hold for the sheet, a `Ref` that has the hold, and a
   stand-in that has the `Ref`. It writes the changes to `names`, and returns the stand-in.
6. When the user drops `sheet`, the `Ref` and its hold become garbage. The next command tells the
   worker to drop the sheet.

The files
---------

Each file imports only from those above it in this list.

    loans.py            `lend`: arguments that stay in the caller
    owning.py           starting and closing workers, for proxies, pools and batches
    uncollected.py      the replies that `proxy.result()` may still ask for
    future.py           `Future`, `wait` and `as_completed`
    blocks.py           keeping a block from going on with a new object after a restart
    holds.py            `Hold`, and how a reference is pickled
    local_arguments.py  references in the arguments for an object in this process
    sending.py          giving a call to its worker
    stream.py           `Stream`
    live_arguments.py   lending, listing and writing back the arguments of a `live` call
    base.py             `BaseProxy`, which is all that the `live` files know of a proxy
    live_registry.py    one stand-in for each object
    local_awaits.py     awaiting a live coroutine of an object in this process
    live_commands.py    sending a stand-in's commands, and opening their replies
    asking_code.py      which Python operation is using a stand-in
    live_protocols.py   `isinstance`, `hash`, NumPy, torch and pandas on a stand-in
    live.py             `Live`, the base class of stand-ins
    live_syntax.py      operators, `with`, `for` and `await` on a stand-in
    live_classes.py     making a stand-in class
    interface.py        `Proxy` and `Ref`
    proxies.py          `ChildProxy` and `LocalProxy`
"""
