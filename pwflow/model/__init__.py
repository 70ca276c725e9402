"""What both front ends produce, and what a master needs from them."""
