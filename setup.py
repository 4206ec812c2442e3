import os
import sysconfig

from setuptools import Extension, setup

# Optional: wherever it is not built, its Python twin runs.
loop = Extension("remoteobj._step.loop_c", ["remoteobj/_step/loop_c.c"], optional=True)
is_wanted = os.name == "posix" and os.environ.get("REMOTEOBJ_PURE_PYTHON", "0") in ("", "0")
if sysconfig.get_config_var("Py_GIL_DISABLED"):  # The extension relies on the GIL.
    is_wanted = False
setup(ext_modules=[loop] if is_wanted else [])
