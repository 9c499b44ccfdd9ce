#include "solver/Packer.h"
