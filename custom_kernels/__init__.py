"""MSL kernel bodies, and the headers that make MSL compile as CUDA and host C++."""
