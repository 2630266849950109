"""Say what a picture shows, with an ordinary Keras program whose `predict` runs on Tensorkiln.

Usage: python examples/classify_picture.py PICTURE [--device opencl]
"""

import argparse
import timeit

import keras
from keras.applications import mobilenet_v2

import tensorkiln.keras


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("--device", default="cpu", help="cpu, opencl or opencl:N")
    parser.add_argument("--weights", default="imagenet", help="a file of MobileNetV2's weights (default: Keras's own)")
    options = parser.parse_args(arguments)

    tensorkiln.keras.install(device=options.device)  # The only line that is not plain Keras.

    model = mobilenet_v2.MobileNetV2(weights=options.weights)
    picture = keras.utils.img_to_array(keras.utils.load_img(options.picture, target_size=(224, 224)))
    batch = mobilenet_v2.preprocess_input(picture[None])
    for _, label, probability in mobilenet_v2.decode_predictions(model.predict(batch, verbose=0), top=3)[0]:
        print(f"{probability:6.1%}  {label}")
    seconds = min(timeit.repeat(lambda: model.predict(batch, verbose=0), number=1, repeat=3))
    print(f"A prediction takes {seconds * 1e3:.1f} ms on {options.device}.")


if __name__ == "__main__":
    main()
