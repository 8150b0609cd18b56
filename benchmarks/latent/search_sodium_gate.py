"""Steady-state opening of a Hodgkin-Huxley sodium gate whose threshold shifts with temperature."""
import torch


def drive_of(millivolts, celsius):
    return (millivolts + 38.43 - 0.217 * (celsius - 6.3)) / 9.6

def fragile(millivolts, celsius):
    drive = drive_of(millivolts, celsius)
    opening = drive / (1 - (-drive).exp())  #@ origin
    closing = 4 * (-(millivolts + 65) / 18).exp()
    return opening / (opening + closing)

def sound(millivolts, celsius):
    drive = drive_of(millivolts, celsius)
    near = drive.abs() < 1e-2
    safe = torch.where(near, 1.0, drive)
    opening = torch.where(near, 1 + drive / 2, -safe / (-safe).expm1())
    closing = 4 * (-(millivolts + 65) / 18).exp()
    return opening / (opening + closing)

def example():
    return (-75 + 20 * torch.rand(5)).requires_grad_(), 18 + 6 * torch.rand(1)

RANGES = [(-90, 50), (5, 39)]

def witness():
    millivolts = torch.tensor([-70, -65, -38.43, -60, -55])
    return millivolts.requires_grad_(), torch.tensor([6.3])
