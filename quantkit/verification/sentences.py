"""Text for models that cannot write their own. Topics recur, so that each has near neighbours."""

SENTENCES = """\
The night train to the coast leaves from platform four.
Our flight was delayed, so we slept on the airport floor.
Is there a bus from the harbour to the old town?
She cycled across the mountains with nothing but a tent.
The ferry does not run when the wind is from the north.
I lost my passport somewhere between the hotel and the station.
Traffic on the ring road was at a standstill for two hours.
A return ticket costs barely more than a single.
Let the dough rise until it has doubled in size.
The soup needs more salt and perhaps a squeeze of lemon.
How long should I roast a chicken of two kilograms?
This bakery sells out of rye bread before nine.
He has not eaten meat since he left school.
Fry the onions slowly, or they will turn bitter.
The waiter brought the wrong dessert, but it was delicious.
Rice keeps for years if it stays dry.
The central bank raised interest rates by half a point.
Shares in the company fell after it missed its forecast.
How do I dispute a charge on my credit card?
Rent now takes up a third of the average wage.
The invoice is due thirty days after delivery.
They saved for a decade before buying a flat.
Exports grew faster than economists had expected.
A pension fund must plan for payments far in the future.
Take one tablet twice a day, with food.
The fever broke on the third night.
Regular exercise lowers the risk of heart disease.
My knee hurts whenever I climb stairs.
The vaccine trial enrolled twelve thousand adults.
Surgeons replaced the valve without opening the chest.
Why do I wake up tired after eight hours of sleep?
Antibiotics do nothing against a virus.
The program crashes when the input file is empty.
Restart the router and wait for the green light.
A hash table finds a key in constant time on average.
I forgot my password and the reset link has expired.
The new phone's battery lasts nearly two days.
Back up the database before you run the migration.
Neural networks learn by following the gradient of a loss.
The server returned an error after sixty seconds.
Heavy rain is expected across the west by evening.
Glaciers in the region have lost a fifth of their ice.
Swallows return to the same barn every spring.
The drought has left the river too low for barges.
Octopuses can open jars from the inside.
Oak trees shelter hundreds of kinds of insect.
The earthquake was felt three hundred kilometres away.
Light from that star set out before the pyramids were built.
The home side scored twice in the last five minutes.
She broke the national record for the marathon.
Who won the chess tournament last year?
The orchestra played the slow movement far too fast.
His second novel is darker and much funnier than the first.
The film was dull, and the ending made no sense.
Tickets for the concert sold out within an hour.
The museum has bought a portrait that was thought lost.
Parliament passed the bill by a narrow majority.
The court ruled that the contract was void.
Turnout in the local elections was the lowest on record.
The treaty ended a war that had lasted thirty years.
Teachers are striking over pay and class sizes.
You must be eighteen to sign this form.
The mayor promised to build ten thousand homes.
Thank you so much for looking after the children yesterday!
""".splitlines()
