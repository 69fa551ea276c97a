"""The array maths of the optimizers. Arrays go in and out, with no trees and no collectives.

Only this package chooses between implementations by platform.
"""
