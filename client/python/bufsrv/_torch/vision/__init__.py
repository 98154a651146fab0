"""on_device(): torchvision's transforms, drawn in a worker and computed on the loader's device.

Every loader imports the modules that carry images, so only transform.py, and inputs.py and steps.py
which it uses, may import torchvision at the top.
"""
