"""Runs `doctor`'s trial of a patch, then one of `patch_programs`, and prints their warnings."""

import json
import logging
import os
import sys

import torch  # noqa: F401  (once for both)

warnings, handler = [], logging.Handler(logging.WARNING)
handler.emit = lambda record: warnings.append(record.getMessage())
logging.getLogger("tilewright").addHandler(handler)

if os.fork():  # so that each starts with nothing known of the patch
    assert os.wait()[1] == 0
    import patch_programs

    getattr(patch_programs, sys.argv[2])()
else:
    from tilewright._cli.patch_trials import TRIALS, patches

    with (patch := getattr(patches, sys.argv[1])).guard():
        TRIALS[patch]()
print(json.dumps(warnings))
