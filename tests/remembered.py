"""Answers of pure functions, kept for the session, since many tests verify the same few beams.

The key is every byte of the arguments, so the product still computes each case once, and nothing is kept
between runs. A test that patches what such a function calls, or that repeats a call on purpose, asks for the
fixture `afresh`.
"""

import hashlib
import io
import pickle
import pkgutil
from collections import OrderedDict
from functools import wraps
from threading import Lock

from epidverify.diagnose.fit_data import Predictions

# Where each function is called, and how many answers are kept. Together they take up to about 500 MB.
PLACES = {
    "epidverify.diagnose.fit_data._dose": 1500,
    "epidverify.diagnose.diagnosis.explain": 100,
    "epidverify.verify.delivery.diagnose": 100,
    "epidverify.verify.measure.predict_dose": 30,
    "epidverify.verify.match.predict_dose": 100,
    "epidverify.convert.analytic.filtered": 30,
    "epidverify.convert.cleaning.band_offsets": 200,
}


class _Contents(pickle.Pickler):
    def persistent_id(self, value):
        return "a cache" if isinstance(value, Predictions) else None


def _digest(arguments):
    pickler = _Contents(stream := io.BytesIO(), protocol=5)
    pickler.fast = True  # so that the bytes do not tell an object's copy from the object
    pickler.dump(arguments)
    return hashlib.sha1(stream.getbuffer()).digest()


def remembering(function, most):
    """An error is not kept. The answers are shared, and must not be changed."""
    answers, lock = OrderedDict(), Lock()

    @wraps(function)
    def remembered(*arguments, **named):
        key = _digest((arguments, named))
        with lock:
            answer = answers.pop(key, None)
        if answer is None:
            answer = function(*arguments, **named)
        with lock:
            answers[key] = answer
            if len(answers) > most:
                answers.popitem(last=False)
        return answer

    return remembered


ORIGINALS = {place: pkgutil.resolve_name(place) for place in PLACES}
