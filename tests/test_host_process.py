"""Using the library must not change the global state of the calling process."""

import json
import os
import subprocess
import sys

from support import build_tiny_settings

STATE_SCRIPT = """
import gc, json, logging, os, random, signal, socket, sys, warnings

# Importing these libraries has side effects of its own, which belong to the baseline.
import matplotlib, numba, numpy, onnx, onnxscript, sklearn.svm, timm, torch, torch.onnx, torchvision
from PIL import Image, ImageFile

def get_state():
    loggers = map(logging.getLogger, ["", "timm", "huggingface_hub", "torch.onnx", "onnxscript", "onnx_ir", "PIL"])
    return {
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "loggers": [(logger.level, list(logger.handlers)) for logger in loggers],
        "disabled log level": logging.root.manager.disable,
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "signal handlers": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "interpreter": (gc.isenabled(), gc.get_threshold(), os.getcwd(), socket.getdefaulttimeout(), sys.stdout),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark),
        "torch generator": torch.get_rng_state().tolist(),
        "numpy generator": numpy.random.get_state()[1].tolist(),
        "mallopt": "mallopt" in c_symbols,
    }

c_symbols = set()
sys.addaudithook(lambda event, arguments: c_symbols.add(arguments[1]) if event == "ctypes.dlsym" else None)
logging.getLogger("timm").setLevel(logging.INFO)
logging.disable(logging.DEBUG)
before = get_state()

import rcnn

data, settings = sys.argv[1], json.loads(sys.argv[2])
run_directory, onnx_path = f"{sys.argv[3]}/run", f"{sys.argv[3]}/model.onnx"
rcnn.train(data, epochs=1, out=run_directory, settings=settings, device="cpu")
model = rcnn.load(run_directory, device="cpu")
rcnn.evaluate(model, data)
rcnn.export(model, onnx_path, int8=data)
rcnn.load(onnx_path).predict(numpy.zeros((64, 64, 3), numpy.uint8))

after = get_state()
for name in before:
    if before[name] != after[name]:
        print(f"{name} changed to {after[name]}")
"""

TELEMETRY_SCRIPT = """
import os, sys

class ImportRecorder:
    def find_spec(self, name, *_):
        if name == "onnxruntime.capi.onnxruntime_pybind11_state":
            value = os.environ.get("ORT_DISABLE_TELEMETRY")
            print(value, flush=True)
            if value != "1":
                os._exit(1)  # before telemetry starts

sys.meta_path.insert(0, ImportRecorder())
import rcnn

rcnn.export
import rcnn.inference.onnx_runtime

print(os.environ.get("ORT_DISABLE_TELEMETRY"))
"""


def run_python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_training_prediction_and_export_leave_process_state_unchanged(squares_directory, tmp_path):
    assert run_python("-c", STATE_SCRIPT, squares_directory, json.dumps(build_tiny_settings()), tmp_path) == ""


def test_onnx_runtime_is_initialised_with_telemetry_off():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert run_python("-c", TELEMETRY_SCRIPT, env=environment).split() == ["1", "None"]
