package reduce

func bestLevel() level { return portable }
