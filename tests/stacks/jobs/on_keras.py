import sys

import keras
import numpy

from leakcb import LeakMonitor

kept = []


class Look(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if "leak" in sys.argv:
            kept.append(self.model.get_weights())


model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(512)])
model.compile(optimizer="adam", loss="mse")
x, y = numpy.ones((64 * 30, 64), "float32"), numpy.ones((64 * 30, 512), "float32")
with LeakMonitor() as monitor:
    steps = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: monitor.step(), on_epoch_end=lambda *_, **__: monitor.epoch_end()
    )
    model.fit(x, y, batch_size=64, epochs=8, callbacks=[Look(), steps], verbose=0)
