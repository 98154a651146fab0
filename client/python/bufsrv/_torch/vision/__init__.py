"""on_device(): torchvision's transforms, drawn in a worker and computed on the loader's device.

Every loader imports the modules that carry images, so only steps.py and transform.py may import
torchvision at the top.
"""
