"""From live training state to trees and tensors."""
