import os

os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="2")

import pytest
import tensorflow as tf

# Two devices, for MirroredStrategy. They must be made before the first operation.
_cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(scope="session")
def strategy():
    """One for all tests: the collectives of two strategies get the same keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
