"""Object detection: boxes, their suppression, and the heads of SSD and Faster R-CNN."""
