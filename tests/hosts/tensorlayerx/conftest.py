import os
import tempfile

# TensorLayerX writes its configuration to the home folder on import.
_home = tempfile.TemporaryDirectory()
os.environ.update(HOME=_home.name, TL_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="2")
