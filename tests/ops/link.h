// What link.cu asks of the GPU, for emulator.h. Its clock moves on by a tick whenever it is read.
#pragma once

unsigned long long link_clock = 1;
unsigned long long globaltimer() { return link_clock += 100; }

unsigned long long atomicAdd(unsigned long long* at, unsigned long long x) { return (*at += x) - x; }
void atomicMax(unsigned long long* at, unsigned long long x) { *at = *at > x ? *at : x; }
